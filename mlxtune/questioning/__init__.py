"""`mlxtune questions`: a model writes questions and answers about documents."""
