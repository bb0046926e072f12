"""Telling a split from the name of a folder, a list or a label file."""

import os
import re
from functools import lru_cache

from halfstep.data.readers.file_index import name_key, split_path

_ROLES = {"trainval": "trainval", "trainvalno": "train", "minival": "val"}
_ROLES |= dict.fromkeys(("train", "training"), "train")
_ROLES |= dict.fromkeys(("val", "valid", "validation", "validate"), "val")
_ROLES |= dict.fromkeys(("test", "testing"), "test")

# These are also ordinary words, or may be, so they only count as a whole name.
_OTHER_NAMES = {
    "train": "trn entrenamiento treino treinamento entrainement entraînement 训练 训练集 訓練 学習",
    "val": "dev devel eval evaluation holdout heldout validating validacion validación validacao "
    "validação validierung 验证 验证集 検証",
    "test": "tst prueba teste 测试 测试集 テスト",
}
_WHOLE_NAMES = _ROLES | {name: role for role, all_ in _OTHER_NAMES.items() for name in all_.split()}
_WHOLE_NAMES |= dict.fromkeys(("trainvalid", "trainvalidation"), "trainval")
_FILLER = "(?:(?:data|set|image|img|photo|pic|file|name|list|id|split|dir|folder|label|sample)s?)*"
_PADDED_NAME = re.compile(f"{_FILLER}({'|'.join(_WHOLE_NAMES)}){_FILLER}")


def plain_role(name: str) -> str | None:
    """Return the split that `name` is the usual word for. train2017 is train."""
    return _ROLES.get(name.lower().rstrip("0123456789_- "))


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """Return the split if `name` says nothing else: training_set, 2_Test, ValImages or dev."""
    found = _PADDED_NAME.fullmatch(re.sub(r"[\W\d_]", "", name_key(name)))
    return _WHOLE_NAMES[found[1]] if found else None


def role_in_name(path: str, version: int) -> str | None:
    """Find the split in the words of a name such as instances_val2017.json or obj_train_data."""
    name = os.path.basename(path)
    stem = split_path(path)[1] if "." in name else name
    roles = {role for word in re.findall("[a-z]+", stem.lower()) if (role := plain_role(word))}
    if not roles and version > 1:
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        has_usual_word = re.search("train|val|test", name.lower())
        roles = {role for word in words if has_usual_word and (role := role_of(word))}
        # A COCO file's name ends with its split, as instances_dev.json does.
        last = re.split(r"[_-]", stem)[-1] if name.lower().endswith(".json") else stem
        roles = roles or {role for each in (stem, last) if (role := role_of(each))}
    return "trainval" if roles == {"train", "val"} else roles.pop() if len(roles) == 1 else None
