"""How a method that is stored on a model refers to that model."""

import copy
import weakref
from typing import Any


class ModelReference:
    """Forms no cycle, so that deleting the model frees its memory at once.

    A method may outlive its model, as in `load_model(...).forward(ids)`. It then gets a shallow
    copy, which has the same modules. Make the reference before the method is stored.
    """

    def __init__(self, model: Any, shallow_copy: Any = None) -> None:
        self._model = weakref.ref(model)
        self._copy = copy.copy(model) if shallow_copy is None else shallow_copy

    def __call__(self) -> Any:
        model = self._model()
        return self._copy if model is None else model

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelReference, (self(), self._copy)
