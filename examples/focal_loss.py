"""Fine-tune with the focal loss (arXiv 1708.02002), which spends less on tokens that are easy.

python examples/focal_loss.py configs/function-calling.yaml
"""

import sys
from dataclasses import dataclass

import mlxtune


@dataclass
class Focal(mlxtune.Objective):
    gamma: float = 2.0

    def loss(self, logprobs, weights):
        surprise = -weights * logprobs
        losses = (1 - logprobs.exp()) ** self.gamma * surprise
        return losses.sum(axis=1), {"cross_entropy": surprise.sum(axis=1)}


if __name__ == "__main__":
    mlxtune.train(sys.argv[1], objective=Focal())
