from contextlib import AbstractContextManager, nullcontext

__all__ = ["weight_jac_t_save_memory"]


def weight_jac_t_save_memory(save_memory: bool = True) -> AbstractContextManager[None]:
    """Accepted, and changes nothing: the engine picks each convolution's kernel by its shape."""
    return nullcontext()
