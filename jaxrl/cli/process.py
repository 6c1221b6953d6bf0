"""Settings of the whole process that make a command start sooner.

Only a command may make them, never the library, and only where the user has not chosen otherwise.
"""

import gc
import os

from jaxrl.support import cache

_FOLDER = "JAX_COMPILATION_CACHE_DIR"


def collect_garbage_less_often() -> None:
    """Importing JAX and gymnax makes millions of lasting objects; scanning them takes a second."""
    gc.set_threshold(200_000, 50, 50)


def use_compilation_cache() -> bool:
    """Turn on JAX's own, before importing JAX. False if the folder is the user's choice."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if _FOLDER in os.environ or not (folder := cache.cache_folder(cache.OF_JAX)):
        return False
    os.environ[_FOLDER] = str(folder)
    return True
