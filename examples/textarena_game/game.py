"""A TextArena game for one player, as an environment. It needs `pip install textarena`."""

import textarena


class Game:
    def reset(self, game="GuessTheNumber-v0", seed=None):
        self.game = textarena.make(f"{game}-raw")  # A raw game gives only its new messages.
        self.game.reset(num_players=1, seed=seed)
        return self._news()

    def step(self, reply):
        done, _ = self.game.step(reply)
        reward = self.game.close()[0][0] if done else 0
        return self._news(), reward, done

    def _news(self):
        _, messages = self.game.get_observation()
        own = textarena.ObservationType.PLAYER_ACTION
        return "\n".join(text for _, text, kind in messages if kind != own)
