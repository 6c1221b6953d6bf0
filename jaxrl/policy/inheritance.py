"""Which encoding a run trains with: its own when resumed, its source's, or a new one."""

from contextlib import suppress
from pathlib import Path

from jaxrl.config.arguments import as_text, with_tags
from jaxrl.config.loading import load_config, to_plain
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, Convention, EncodingConfig
from jaxrl.policy.transfer import source_folder
from jaxrl.runs.reader import CONFIG, StoredRun, holds_run
from jaxrl.support.components import UserObjects, passed_name
from jaxrl.support.errors import InputError

_INPUTS = ("policy_inputs", "critic_inputs")
_CHOSEN_IF_NULL = {"network": ("channels", "initial_std"), "evaluation": ("greedy",)}
"""Null leaves these to jaxrl, and a stored run may have been given a value of its own."""
_FOR_INPUTS = (Convention.BYTE_IMAGES, Convention.INT32_OBSERVATIONS)


def inherit_encoding(config: Config, given: UserObjects, resumed: Path | None) -> Config:
    """The config to train with. `resumed` is a folder that may hold its run."""
    if resumed is not None and holds_run(resumed) and (resumed / CONFIG).exists():
        stored = StoredRun(resumed).config
        return _marking_trained(_as_stored(config, given, stored), stored, "")
    if config.init_from is not None:
        try:
            source = StoredRun(source_folder(config)).config
            return _marking_trained(_as_source(config, source), source, "network.", "algorithm.")
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
    return config.model_copy(update={"encoding": EncodingConfig()})


def _marking_trained(config: Config, earlier: Config, *blocks: str) -> Config:
    ours, theirs = (flatten(to_plain(each)) for each in (config, earlier))
    same = (key for key in ours.keys() & theirs.keys() if ours[key] == theirs[key])
    return config.marked(trained=[key for key in same if key.startswith(blocks)])


def _as_stored(config: Config, given: UserObjects, stored: Config) -> Config:
    """A stored run may spell the same environment otherwise."""
    if stored.env.id == passed_name(given.env, outermost=True):
        config = config.changed("env", id=stored.env.id)
    with suppress(InputError):  # A tuple, for one, may have been stored and passed on as a list.
        untyped = load_config({"env.params": as_text(config.env.params)}).env.params
        if with_tags(untyped) == with_tags(stored.env.params):
            config = config.changed("env", params=stored.env.params)
    config = config.model_copy(update={"encoding": stored.encoding})
    ours, theirs = (to_plain(each)["env"] for each in (config, stored))
    is_other = any(ours[key] != theirs[key] for key in ("id", "params", "wrappers"))
    if is_other or any(config.network[key] != stored.network[key] for key in _INPUTS):
        # Resuming refuses that change by its key, which says more than what follows from it.
        config = config.changed("encoding", inputs=(), critic_inputs=(), actions=())
    for block, keys in _CHOSEN_IF_NULL.items():
        unset = (key for key in keys if not config.layer(f"{block}.{key}"))
        kept = {key: stored[block][key] for key in unset if config[block][key] is None}
        config = config.changed(block, **kept)
    return config


def _as_source(config: Config, source: Config) -> Config:
    for key in ("image_layout", "image_scale"):
        if config.env[key] not in (None, source.env[key]):
            raise InputError(
                f"env.{key} would give the parameters other inputs than they were trained on. "
                "Leave it out, and the source's reading is kept."
            )
    theirs, network = source.encoding, config.network
    keys = (*_INPUTS, "channels") if not (network.kernels or network.strides) else _INPUTS
    config = config.changed("network", **{x: source.network[x] for x in keys if network[x] is None})
    return config.model_copy(update={"encoding": theirs}).changed(
        "encoding",
        carried=None,
        privileged=None if theirs.inputs else (),  # With no record of its inputs, it read them all.
        conventions=tuple(each for each in theirs.conventions if each in _FOR_INPUTS),
    )
