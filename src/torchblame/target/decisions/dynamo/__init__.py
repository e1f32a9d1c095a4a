"""The decisions of Dynamo."""
