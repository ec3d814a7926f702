"""The sets of ranks that take part in a collective together."""

from trainer.config.mesh import Mesh


def rank_groups(mesh: Mesh) -> dict[str, list[list[int]]]:
    """For tp and for dp, the lists of ranks that differ along that axis alone."""
    stages, replicas, shards = range(mesh.pp), range(mesh.dp), range(mesh.tp)
    return {
        "tp": [[mesh.rank(s, d, t) for t in shards] for s in stages for d in replicas],
        "dp": [[mesh.rank(s, d, t) for d in replicas] for s in stages for t in shards],
    }
