// Colours generated code, which is C++ or Python. There can be megabytes of it, so it is coloured only when shown.

const MOST_COLOURED = 40_000;
const KEYWORDS = "and|as|assert|auto|bool|class|const|def|del|double|elif|else|extern|float|for|from|if|import|in|"
  + "u?int(?:\\d+_t)?|not|or|return|static|static_cast|void|while|with";
const TOKEN = new RegExp(String.raw`(?<c>(?:#|^\s*//).*)|(?<s>"[^"\n]*"|'[^'\n]*')|\b(?<k>${KEYWORDS})\b|\b(?<n>\d[\w.]*)`, "gm");

function colouredCode(code) {
  const pieces = [];
  let done = 0;
  for (const match of code.slice(0, MOST_COLOURED).matchAll(TOKEN)) {
    const style = Object.keys(match.groups).find((name) => match.groups[name]);
    pieces.push(code.slice(done, match.index), html("span", { class: style }, match[0]));
    done = match.index + match[0].length;
  }
  return html("pre", {}, pieces, code.slice(done));
}

// Inductor nests C++ deeply, and the pane is narrow.
const narrowed = (code) => code.replace(/^ +/gm, (indent) => indent.slice(indent.length >> 1));
