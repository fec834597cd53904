"""The text model of a multimodal one: the same class, without its other encoders."""

from typing import Any, NoReturn

from torch import nn


class LeftOut(nn.Module):
    """Stands in for a part that text does not need."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._problem = f"moekit loads only the text model, and left out {name}"

    def forward(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(self._problem)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{vars(self).get('_problem')}, so it has no {name}")


def left_out(model: Any) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, LeftOut)]


def text_only(model_class: Any) -> Any:
    """A subclass that drops those parts as it is built, so that `from_pretrained` wants none."""

    def initialise(self: Any, *arguments: Any, **options: Any) -> None:
        self.__class__ = model_class  # Only the constructor differs, and pickle needs the real one.
        model_class.__init__(self, *arguments, **options)
        _leave_out(self, "", {self.get_decoder(), self.get_output_embeddings()})

    members = {"__init__": initialise, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


def _leave_out(module: nn.Module, prefix: str, needed: set[nn.Module]) -> None:
    if module in needed:
        return
    for name, child in list(module.named_children()):
        if not needed.isdisjoint(child.modules()):
            _leave_out(child, f"{prefix}{name}.", needed)
        elif any(True for _ in child.parameters()):
            setattr(module, name, LeftOut(prefix + name))
