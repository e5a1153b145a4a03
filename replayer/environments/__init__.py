"""Engine environments: the current one, an existing one, or one that is built once and cached."""

from rolltape.replayer.environments.environment import Environment, download_notice, prepare

__all__ = ["Environment", "download_notice", "prepare"]
