"""The hook by which peft gives each row of a batch its own adapter."""

from functools import partial


def passes_adapter_names(hook: object) -> bool:
    """Whether it is that hook. Graphs allow it, since their guard watches the adapter names."""
    function = hook.func if isinstance(hook, partial) else None
    is_pefts = getattr(function, "__module__", "").startswith("peft.")
    return is_pefts and getattr(function, "__name__", "") == "_adapter_names_pre_forward_hook"
