"""A made-up cgroup tree, in which this process is /job/step."""

from jaxrl.support import resources

GIB = 2**30


def confine(folder, monkeypatch, files, controllers="", root="/"):
    """With `controllers` the tree is of version 1. `root` is the level that is mounted."""
    proc, mount = folder / "proc", folder / "cgroup"
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
    contents = {mount / name: text for name, text in files.items()} | {
        proc / "cgroup": f"9:cpuset:/other\n{4 if controllers else 0}:{controllers}:/job/step",
        proc / "mountinfo": "27 1 254:0 / / rw,relatime - ext4 /dev/vda rw\n"
        f"40 27 0:36 {root} {mount} rw,nosuid,relatime shared:9 - {kind}",
    }
    for file, text in contents.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_PROC", proc)
