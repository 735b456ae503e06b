"""The one reading of `zero_grad`'s two spellings."""


def resolve_set_to_none(
    set_to_none: bool | None, set_grads_to_None: bool | None, default: bool = True
) -> bool:
    """Whether to drop gradients, or else fill them with zeros. None means "not given"."""
    if set_to_none is None:
        return default if set_grads_to_None is None else bool(set_grads_to_None)
    if set_grads_to_None is not None and bool(set_to_none) != bool(set_grads_to_None):
        raise ValueError(
            f"zero_grad got set_to_none={set_to_none} and set_grads_to_None={set_grads_to_None}. "
            "These are two spellings of one option: pass only one."
        )
    return bool(set_to_none)
