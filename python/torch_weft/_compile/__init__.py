"""The `torch.compile` back end: from Dynamo's graph, through AOTAutograd, to programs of engine graphs."""
