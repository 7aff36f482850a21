"""The names of an optimizer's settings, and which of them each framework has."""

from typing import NamedTuple

Settings = dict[str, float]

RATE = "learning_rate"
SCHEDULE = "schedule"
"""1 if the rate follows a schedule. `schedule=Class` and `schedule.argument` say which."""
SCHEDULED_RATE = "current_learning_rate"
ACCUMULATION = "gradient_accumulation_steps"
DECOUPLED = "decoupled_weight_decay"
"""1 if the decay shrinks the weight, and 0 if it is added to the gradient."""
UNSCALED = "unscaled_weight_decay"
"""1 if the decay is not multiplied by the rate, as in TensorFlow Addons."""
CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
SLOT_SWITCHES = ("momentum", "centered", "amsgrad", "use_ema", ACCUMULATION)
"""Turning one of these on or off changes which slots there are."""
SWITCHES = (
    *(*SLOT_SWITCHES, *CLIPS, "nesterov", "weight_decay", UNSCALED),
    *("dampening", "lr_decay", "maximize", "decay", "eps_root"),
)
"""The settings that are off at 0, and in an optimizer that lacks them."""
IN_VARIABLES = (RATE, SCHEDULED_RATE, "beta_1", "beta_2", "momentum", "rho", "decay")
"""The settings that a checkpoint may hold as tensors."""
DEFAULT_BETAS = {"beta_1": 0.9, "beta_2": 0.999}


class Convention(NamedTuple):
    """What the optimizers of one framework have in common."""

    name: str
    maker: str
    switches: tuple[str, ...]
    """Those that may be on in an optimizer that does not state them."""
    decouples: bool | None = True
    """Whether its weight decay is decoupled, in classes other than AdamW. None if that varies."""
    stores_rate: bool = False
    """Whether its files state a constant learning rate."""
    is_lazy: bool = False
    """Whether it keeps nothing for a weight, not even a step, until that gets a gradient."""
    has_groups: bool = False
    """Whether it sets weights apart only in groups, which are dicts that take any setting."""
    to_show_settings: str = ""


_COMMON = ("momentum", "nesterov", "centered", "amsgrad")
_DECAY = ("weight_decay",)
CONVENTIONS = {
    each.name: each
    for each in (
        Convention("tf1", "TF1", _COMMON),
        Convention("legacy", "Keras", (*_COMMON, *CLIPS, "decay"), stores_rate=True),
        Convention("keras", "Keras", (*SLOT_SWITCHES, *_COMMON, *CLIPS, *_DECAY), stores_rate=True),
        Convention(
            "torch",
            "PyTorch",
            (*_COMMON, *_DECAY, "dampening", "lr_decay", "maximize"),
            decouples=False,
            is_lazy=True,
            has_groups=True,
        ),
        Convention(
            "optax",
            "optax",
            (*_COMMON, *CLIPS, *_DECAY, "eps_root"),
            decouples=None,
            to_show_settings=". Use optax.inject_hyperparams",
        ),
    )
}
