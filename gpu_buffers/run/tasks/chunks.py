"""`--env-kwargs action_chunk=K` in any script, whose loop goes on counting and discounting by its own actions."""

from typing import Any

from ..messages.errors import notify
from ..startup.flag import Role, Roles


class ChunkDiscount:
    """A `Discount` is for one step. The environment gets it as `chunk_gamma`, and the run's `args` its K-th power."""

    def __init__(self, roles: Roles) -> None:
        self.roles, args = roles, roles.args
        self.given: dict[str, Any] = {}
        kwargs = getattr(args, "env_kwargs", {})
        if type(size := kwargs.get("action_chunk")) is int and size > 1 and (name := roles.name(Role.DISCOUNT)):
            gamma = kwargs.get("chunk_gamma", getattr(args, name))
            if isinstance(gamma, int | float) and 0 <= gamma <= 1:  # the environment refuses any other
                self.given = {"env_kwargs": kwargs, name: getattr(args, name)}
                vars(args).update({"env_kwargs": {**kwargs, "chunk_gamma": gamma}, name: gamma**size})

    def confirm(self, env: Any) -> None:
        if self.given and (size := getattr(env, "action_chunk", 1)) > 1:
            discount = self.roles.value(Role.DISCOUNT)
            notify(f"An action is {size} steps, so the discount from one to the next is {discount:.6g}.")
        else:  # the argument was the simulator's own
            vars(self.roles.args).update(self.given)
