"""Translates the peers' data-parallel attention, whose ranks all belong to one copy of the model.

In SGLang, `--tp 8 --dp 8 --enable-dp-attention` divides the 8 ranks into 8 groups. In vLLM, `-dp 8` with
`--enable-expert-parallel` spreads one set of experts over DP x TP ranks. Here --dp-size counts whole pipelines of
each role, so either line would otherwise take many times its 8 GPUs.
"""

from collections.abc import Callable

from baton.common.errors import UserError
from baton.deploy.setting import Setting, plain_name

_WIDEST_STAGE = 8  # the GPUs of a usual host
_UNSET = Setting("", None, "")
_TRANSLATED = ("tp_size", "pp_size", "dp_size", "enable_dp_attention")


def without_data_parallel_attention(fields: dict[str, Setting], note: Callable[[str], object]) -> dict[str, Setting]:
    """The settings of one colocated pipeline on as many GPUs as the peer would use. One that names a role is kept."""
    dp = next((each for each in fields.values() if each.name == "dp_size"), _UNSET)
    sglangs = fields.get("enable_dp_attention", _UNSET)
    switch = sglangs if sglangs.is_on else fields.get("enable_expert_parallel", _UNSET)
    # SGLang's --ep-size turns expert parallelism on too, but there each replica is whole.
    is_vllms = "enable_expert_parallel" in plain_name(switch.where)
    if not (switch is sglangs or is_vllms) or not switch.is_on or dp.ranks == 1:
        return fields

    tp, pp = (fields.get(name, _UNSET).ranks for name in ("decode_tp", "decode_pp"))
    if is_vllms:
        tp *= dp.ranks
    elif tp % dp.ranks:
        raise UserError(
            f"With {switch.where}, --dp-size {dp.ranks} must divide --tp-size {tp}, which counts the GPUs; "
            "or leave all three out, and Baton picks a layout."
        )
    if tp % _WIDEST_STAGE == 0:  # only activations then pass between hosts
        tp, pp = _WIDEST_STAGE, pp * tp // _WIDEST_STAGE
    note(
        f"{dp.where} with {switch.where} is one copy of the model on {tp * pp} GPUs, so it becomes "
        f"--tp-size {tp} --pp-size {pp} --prefill-replicas 0. Without these flags, Baton picks a layout."
    )
    layout = {"prefill_tp": tp, "decode_tp": tp, "prefill_pp": pp, "decode_pp": pp}
    layout |= {"prefill_replicas": 0, "decode_replicas": 1}
    kept = {name: each for name, each in fields.items() if each.name not in _TRANSLATED}
    return {name: Setting(dp.name, str(value), dp.where) for name, value in layout.items()} | kept
