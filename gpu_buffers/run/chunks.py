"""`--env-kwargs action_chunk=K` in any script, whose loop goes on counting and discounting by its own actions."""

from typing import Any

from .messages.errors import notify


class ChunkDiscount:
    """`--gamma` is for one step. The environment gets it as `chunk_gamma`, and the script its K-th power."""

    def __init__(self, args: Any) -> None:
        self.args, self.given = args, None
        kwargs = getattr(args, "env_kwargs", {})
        if type(size := kwargs.get("action_chunk")) is int and size > 1 and hasattr(args, "gamma"):
            gamma = kwargs.get("chunk_gamma", args.gamma)
            if isinstance(gamma, int | float) and 0 <= gamma <= 1:  # the environment refuses any other
                self.given = kwargs, args.gamma
                args.env_kwargs, args.gamma = {**kwargs, "chunk_gamma": gamma}, gamma**size

    def confirm(self, env: Any) -> None:
        if self.given and (size := getattr(env, "action_chunk", 1)) > 1:
            notify(f"An action is {size} steps, so the discount from one to the next is {self.args.gamma:.6g}.")
        elif self.given:  # the argument was the simulator's own
            self.args.env_kwargs, self.args.gamma = self.given
