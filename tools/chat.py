"""Talks with a model in the terminal, or answers one prompt from a pipe.

moekit chat MODEL
echo "Why is the sky blue?" | moekit chat MODEL

MODEL is a Hugging Face name, a folder or a GGUF file. Ctrl-C ends an answer, and Ctrl-D the chat.
"""

import contextlib
import importlib
import io
import signal
import sys
from typing import TYPE_CHECKING, cast

from absl import flags

from moekit import _cli
from moekit._machine import is_out_of_memory
from moekit.tools import _model_flags

if TYPE_CHECKING:
    from moekit.tools._conversation import Conversation

_MODEL = _model_flags.define_for_running()
_SYSTEM = flags.DEFINE_string("system", None, "The system prompt.")
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 4096, "The longest answer.", lower_bound=1)
_TEMPERATURE = flags.DEFINE_float(
    "temperature", None, "0 is greedy. Default: the model's own settings.", lower_bound=0
)
_KEYS = "Ctrl-C ends an answer, /clear starts a new conversation, and Ctrl-D ends the chat."


def _talk(conversation: "Conversation") -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # This gives `input` line editing and a history.
    print(_KEYS, file=sys.stderr)
    while True:
        try:
            if (prompt := input("> ").strip()) == "/clear":
                conversation.clear()
            elif prompt:
                conversation.answer(prompt)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:  # It was meant for an answer that had just ended, or for a line.
            print(f"\n{_KEYS}", file=sys.stderr)
        except Exception as error:
            if not (isinstance(error, ValueError) or is_out_of_memory(error)):
                raise
            print(f"error: {str(error) or 'out of memory'}\n{_KEYS}", file=sys.stderr)


def main(argv: list[str]) -> int:
    source = _model_flags.open_source(argv, _MODEL)
    if not source.tokenizer.chat_template:
        raise _cli.UsageError(f"{source.name} has no chat template: use an instruction-tuned model")
    cast(io.TextIOWrapper, sys.stdin).reconfigure(errors="replace")
    piped = None if sys.stdin.isatty() else sys.stdin.read().strip()
    if piped == "":
        raise _cli.UsageError("standard input holds no prompt")
    from moekit.tools._conversation import Conversation

    try:
        conversation = Conversation(source, _SYSTEM.value, _MAX_TOKENS.value, _TEMPERATURE.value)
        if piped is not None:
            return 0 if conversation.answer(piped) else 128 + signal.SIGINT
    except ValueError as error:
        raise _cli.UsageError(str(error)) from error
    _talk(conversation)
    return 0


if __name__ == "__main__":
    _cli.run(main)
