"""A real `moekit serve` on a free port, and the `openai` client that talks to it."""

import contextlib
import re
import signal
import subprocess
import sys
import time

import openai

from tests.serving import chatty

COMMAND = ["-m", "moekit.tools._command", "serve"]
HELLO = chatty.turns("w10 w11 w12")


class Server:
    def __init__(self, process, log, name):
        self.process, self.log, self.name = process, log, name
        (self.url,) = self.wait_for(r"running on (http://127\.0\.0\.1:\d+)")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def wait_for(self, pattern):
        deadline = time.monotonic() + 240
        while not (match := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return match.groups()

    def ask(self, messages=HELLO, **options):
        options = {"model": self.name, "max_tokens": 12, **options}
        return self.client.chat.completions.create(messages=messages, **options)

    def text(self, messages=HELLO, stream=False, **options):
        reply = self.ask(messages, stream=stream, **options)
        if not stream:
            return reply.choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)


@contextlib.contextmanager
def running(scratch, model, *flags, alias=None, stop=signal.SIGINT):
    command = [sys.executable, *COMMAND, model, "--port=0", "--threads=1", *flags]
    command += [f"--alias={alias}"] if alias else []
    with (log := scratch / "log").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield Server(process, log, alias or str(model))
        process.send_signal(stop)
        assert process.wait(60) in (0, 128 + stop), log.read_text()
    finally:
        process.kill()
