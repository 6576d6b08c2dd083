"""How many ranks a layout has, and the layout that a server takes where its flags leave that open."""

from baton.common.messages import Role
from baton.common.options import Options


def roles(options: Options) -> list[Role]:
    return ["prefill", "decode"] if options.prefill_replicas else ["decode"]


def shard_count(options: Options) -> int:
    """The processes that hold weights, over the whole cluster."""
    return sum(options.replicas(role) * options.pp(role) * options.tp(role) for role in roles(options))


def choose_layout(given: Options, layers: int, gpus: int) -> Options:
    """The largest layout in which each rank has a GPU, or else the smallest. `gpus` is 0 on a CPU."""
    layouts = _open_layouts(given, layers)
    fitting = [layout for layout in layouts if not gpus or shard_count(layout) <= gpus]
    return fitting[0] if fitting else layouts[-1]


def _open_layouts(given: Options, layers: int) -> list[Options]:
    """Those that the flags allow, from the most ranks to the fewest."""
    depths = [given.prefill_pp] if given.prefill_pp else [min(2, layers), 1]
    choices = [(given.prefill_replicas, depth) for depth in depths]
    if "prefill_replicas" not in given.model_fields_set:
        choices.append((0, depths[-1]))
    return [given.model_copy(update={"prefill_replicas": count, "prefill_pp": depth}) for count, depth in choices]


def explain_layout(given: Options, chosen: Options, layers: int, gpus: int) -> list[str]:
    """Sentences for the user: which layout runs on the GPUs, why, and what it leaves idle or shared."""
    ranks = shard_count(chosen)
    parts = [f"{chosen.replicas(role)} {role} x PP {chosen.pp(role)} x TP {chosen.tp(role)}" for role in roles(chosen)]
    mode = "" if chosen.prefill_replicas else ", colocated"
    sentences = [f"Layout: {' and '.join(parts)}{mode}, which is {count(ranks, 'rank')} for {count(gpus, 'GPU')}."]

    larger = [layout for layout in _open_layouts(given, layers) if shard_count(layout) > ranks]
    if larger and ranks <= gpus:
        passed_over = "A second prefill stage" if chosen.prefill_replicas else "A separate prefill pipeline"
        flag = "--prefill-pp 2" if chosen.prefill_replicas else "--prefill-replicas 1"
        sentences.append(f"{passed_over} ({flag}) would need {shard_count(larger[-1])} GPUs.")
    if ranks < gpus:
        cures = "--tp, --decode-replicas or --prefill-replicas"
        sentences.append(f"That leaves {count(gpus - ranks, 'GPU')} idle. To use more, raise {cures}.")
    if ranks > gpus:
        sentences.append("Ranks share GPUs, so they take turns, and each holds weights of its own.")
        for flag, field, value in ("--prefill-pp 1", "prefill_pp", 1), ("--prefill-replicas 0", "prefill_replicas", 0):
            if shard_count(chosen.model_copy(update={field: value})) <= gpus:
                sentences.append(f"With {flag}, each has its own.")
                break
    return sentences


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
