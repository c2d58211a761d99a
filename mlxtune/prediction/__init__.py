"""Use a tuned model: answer rows, choose among classes, and write the results."""
