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


def use_compilation_cache() -> None:
    """For what a simulator's own code compiles. Call before importing JAX."""
    if _FOLDER not in os.environ and (folder := cache.cache_folder(cache.OF_JAX)):
        os.environ[_FOLDER] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def trim_caches() -> None:
    if cache.is_our_choice(os.environ.get(_FOLDER)):
        cache.trim(cache.PROGRAMS, cache.OF_JAX)
