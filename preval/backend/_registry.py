"""Look up a backend by name, importing only the requested one."""

from importlib import import_module
from typing import Any, cast

from preval.backend._protocol import Backend

_ENTRY_POINT_GROUP = "preval.backends"
# These are entry points too, but scanning takes 30 ms and a source checkout has none.
_BUILT_IN_BACKENDS = {
    "numpy": ("preval_numpy", "NumpyBackend"),
    "cupy": ("preval_cupy", "CupyBackend"),
}
_PROTOCOL_MEMBERS = [*Backend.__annotations__, *(name for name in vars(Backend) if name[0] != "_")]


def available_backends() -> list[str]:
    """List the names of the installed backends, without loading any.

    Returns
    -------
    list of str
        Sorted names. ``"cupy"`` is listed even where CuPy is missing.
    """
    return sorted({*_BUILT_IN_BACKENDS, *_find_plugins().names})


def get_backend(backend: str | Backend) -> Backend:
    """Return the backend with this name, or validate the given backend object.

    Parameters
    ----------
    backend : str or Backend
        A name from :func:`available_backends`, or a backend object.

    Returns
    -------
    Backend
        An object that has every member of the protocol.
    """
    instance = _create_backend(backend) if isinstance(backend, str) else backend
    if isinstance(instance, type):
        raise TypeError(f"backend must be a name or an object; try {instance.__name__}().")
    missing = [name for name in _PROTOCOL_MEMBERS if not hasattr(instance, name)]
    if missing:
        raise TypeError(
            f"backend {backend!r} lacks {', '.join(missing)}. Subclass "
            "preval.backend.ArrayBackend and set xp to get all of them."
        )
    return cast(Backend, instance)


def _find_plugins() -> Any:
    from importlib.metadata import entry_points

    return entry_points(group=_ENTRY_POINT_GROUP)


def _create_backend(name: str) -> Any:
    if name in _BUILT_IN_BACKENDS:
        module, attribute = _BUILT_IN_BACKENDS[name]
        return getattr(import_module(module), attribute)()
    plugins = _find_plugins()
    if name not in plugins.names:
        raise ValueError(f"Unknown backend {name!r}. Available: {', '.join(available_backends())}.")
    try:
        return plugins[name].load()()
    except Exception as error:
        raise ImportError(
            f"backend {name!r} ({plugins[name].value}) failed to load: {error!r}"
        ) from error
