"""Which class runs a drafter that has weights."""

from baton.common.models.config import ModelConfig
from baton.common.models.families.eagle3 import Eagle3
from baton.common.models.families.mtp import Mtp
from baton.common.speculation.draft_model import DraftModel
from baton.common.speculation.eagle3 import Eagle3Drafter
from baton.common.speculation.mtp import MtpDrafter, OneChoiceMtpDrafter


def drafter_class(draft: ModelConfig) -> type[DraftModel]:
    match draft.family:
        case Eagle3():
            return Eagle3Drafter
        case Mtp(module=module) if module.chooses_once:
            return OneChoiceMtpDrafter
        case Mtp():
            return MtpDrafter
    return DraftModel
