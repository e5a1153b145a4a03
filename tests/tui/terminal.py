"""The real command in a pseudo-terminal."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

ROWS, COLUMNS = 45, 160


class Terminal:
    def __init__(self, *arguments):
        self.descriptor, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
        environment = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        command = [sys.executable, "-m", "rolltape", *arguments]
        self.written = b""
        self.started = time.perf_counter()
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)

    def until(self, text):
        """Seconds from the start until the text is on the screen."""
        while text.encode() not in self.written:
            if not select.select([self.descriptor], [], [], 60)[0]:
                self.process.kill()
                raise TimeoutError(text)
            self.written += os.read(self.descriptor, 1 << 16)
        return time.perf_counter() - self.started

    def send(self, keys):
        os.write(self.descriptor, keys.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.descriptor)
