"""Export a model that scores how well a help article answers a support ticket."""
import torch
import torch.nn.functional as F
from torch import nn


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 12)
        self.ask = nn.Linear(12, 8)
        self.answer = nn.Linear(12, 8)

    def forward(self, ticket, article):
        question = torch.tanh(self.ask(self.words(ticket).mean(1)))
        reply = F.gelu(self.answer(self.words(article).amax(1)))
        return torch.sigmoid(4 * F.cosine_similarity(question, reply))


torch.manual_seed(0)
model = Ranker().eval()
tokens = torch.randint(0, 50, (4, 7))
program = torch.export.export(model, (tokens, tokens))
served = program.module()
ticket, article = torch.randint(0, 50, (2, 4, 7))
torch.testing.assert_close(served(ticket, article), model(ticket, article))
