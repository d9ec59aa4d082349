"""A window that shows frames in real time."""

import time

import numpy as np
import pygame
from numpy.typing import NDArray


class Window:
    """Each env has its own, so closing one leaves the others open."""

    def __init__(self, size: tuple[int, int]) -> None:
        pygame.display.init()
        self._window, self._shown_at, self.is_open = pygame.Window("safegym", size), 0.0, True
        # Gymnasium's own envs shut all of pygame down when they close.
        pygame.register_quit(self.close)

    def show(self, frame: NDArray[np.uint8], seconds: float) -> None:
        """Show the frame, no sooner than `seconds` after the last."""
        pygame.event.pump()
        self._window.get_surface().blit(pygame.image.frombuffer(frame.data, frame.shape[1::-1], "RGB"))
        now = time.perf_counter()
        self._shown_at = max(self._shown_at + seconds, now)
        time.sleep(self._shown_at - now)
        self._window.flip()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._window.destroy()
