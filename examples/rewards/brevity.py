"""A reward function as TRL has them. It gets the rows' fields too, as keyword arguments."""


def brevity(completions, **kwargs):
    """A model that has never been exactly right needs a reward for getting closer."""
    return [1 / (1 + len(messages[0]["content"]) / 10) for messages in completions]
