import shutil

import numpy as np
import pytest
from PIL import Image

from halfstep.data.voc import read_voc
from halfstep.data.voc_xml import VocObject, parse_annotation
from halfstep.errors import InputError
from tests.support import voc_xml, write_voc

CLEAN = voc_xml([("café", 1, 2, 30.5, 40)])
DECLARED = '<?xml version="1.0" encoding="{}"?>\n' + CLEAN


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        DECLARED.format("utf-8").encode("cp1252"),
        DECLARED.format("gbk").encode("gbk"),
        DECLARED.format("utf-16").encode(),
        ("\n " + DECLARED.format("utf-8")).encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("café", "\n  cafe\u0301 ").encode(),
        CLEAN.replace("30.5", " 30,5 ").encode(),
        CLEAN.replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">').encode(),
        CLEAN.replace(
            "<name>", "<part><name>hand</name><bndbox/></part><difficult/><name>"
        ).encode(),
        voc_xml([("café", 30.5, 40, 1, 2)]).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "a.xml").write_bytes(content)
    assert parse_annotation(tmp_path / "a.xml").objects == [
        VocObject("café", (1, 2, 30.5, 40), False)
    ]


def test_all_broken_files_are_reported_at_once(tmp_path):
    labels = write_voc(tmp_path) / "Annotations"
    broken = {
        "img0.xml": (CLEAN[:60], "not well-formed"),
        "img1.xml": (voc_xml([("cat", "nan", 2, 3, 4)]), "<xmin> is 'nan'"),
        "img2.xml": (voc_xml([("", 1, 2, 3, 4)]), "has no <name>"),
        "img3.xml": (voc_xml([("cat", 100, 2, 130, 4)]), "outside its 80×60 image"),
        "img4.xml": (voc_xml([("cat", 0.1, 0.1, 0.5, 0.5)]), "in fractions"),
        "img5.xml": ('<!DOCTYPE a [<!ENTITY e "x">]>' + CLEAN, "entities"),
        "lonely.xml": (CLEAN, "no image has its name"),
    }
    for name, (text, _) in broken.items():
        (labels / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError) as error:
        read_voc(tmp_path, 0.2)
    for line, (name, (_, cause)) in zip(
        str(error.value).splitlines()[1:], broken.items(), strict=True
    ):
        assert name in line
        assert cause in line


def stems(split):
    return [split.images.path(index).stem for index in range(len(split))]


def write_lists(root, **lists):
    folder = root / "ImageSets" / "Main"
    folder.mkdir(parents=True)
    for name, text in lists.items():
        (folder / f"{name}.txt").write_text(text, encoding="utf-8-sig")


def test_lists_decide_the_splits(tmp_path):
    write_voc(tmp_path, count=6)
    write_lists(
        tmp_path,
        trainval="img0\r\n\r\nC:\\old\\img1.jpg\nimg2  1\nimg3\n",
        val="img3",
        test="img4\nwithheld",
    )
    dataset = read_voc(tmp_path, 0.2)
    assert (stems(dataset.train), stems(dataset.val)) == (["img0", "img1", "img2"], ["img3"])
    assert dataset.notes == ["Left out 1 labelled images that belong to no split."]


def test_a_listed_image_without_labels_is_an_error(tmp_path):
    write_lists(write_voc(tmp_path), train="img0\nimg77\n", val="img1")
    with pytest.raises(InputError, match=r"train\.txt, line 2: .*img77"):
        read_voc(tmp_path, 0.2)


def test_folders_decide_the_splits_even_where_names_repeat(tmp_path):
    write_voc(tmp_path, count=3, images="images/train", labels="labels/train")
    write_voc(tmp_path, ["dog", "emu"], count=2, images="images/valid", labels="labels/valid")
    dataset = read_voc(tmp_path, 0.2)
    assert dataset.classes == ["cat", "dog", "emu"]
    assert dataset.val.images.path(0).parent.name == "valid"
    assert dataset.val.objects(0).labels.tolist() == [1, 2]


def test_without_a_validation_split_one_is_held_out_wherever_the_folder_lies(tmp_path):
    first = read_voc(write_voc(tmp_path / "a"), 0.3)
    second = read_voc(shutil.copytree(tmp_path / "a", tmp_path / "train" / "b"), 0.3)
    assert (len(first.train), len(first.val)) == (7, 3)
    assert "no validation split" in first.notes[0]
    assert first.fingerprint() == second.fingerprint()


def test_litter_masks_and_stale_names_do_not_confuse_it(tmp_path):
    clean = read_voc(write_voc(tmp_path), 0.2).fingerprint()
    for folder in ("__MACOSX", "SegmentationClass"):
        (tmp_path / folder).mkdir()
    (tmp_path / "__MACOSX" / "img1.xml").write_bytes(b"\0\5")
    (tmp_path / "Annotations" / "._img1.xml").write_bytes(b"\0\5")
    (tmp_path / "pom.xml").write_text("<project/>")
    (tmp_path / "loop").symlink_to(tmp_path)
    Image.new("P", (80, 60)).save(tmp_path / "SegmentationClass" / "img1.png")
    (tmp_path / "JPEGImages" / "img2.jpg").rename(tmp_path / "JPEGImages" / "IMG2.JPG")
    label = tmp_path / "Annotations" / "img3.xml"
    label.write_text(label.read_text().replace("<filename>", "<filename>img4.jpg"))
    assert read_voc(tmp_path, 0.2).fingerprint() == clean


def test_what_is_left_out_is_counted(tmp_path):
    labels = write_voc(tmp_path, count=4) / "Annotations"
    write_lists(tmp_path, train="img0\nimg1", val="img2")
    (labels / "img0.xml").write_text(voc_xml([("cat", 5, 5, 5, 9)], size=(60, 80)))
    (labels / "img1.xml").write_text(voc_xml([("cat", -3, 5, 85, 9)], size=(80, 60)))
    (labels / "img3.xml").unlink()
    dataset = read_voc(tmp_path, 0.2)
    assert [dataset.train.objects(i).boxes.tolist() for i in (0, 1)] == [[], [[0, 5, 80, 9]]]
    assert [note.split(": ", 1)[1] for note in dataset.notes] == [
        "1 (first: img3.jpg).",
        "1 (first: img0.xml).",
        "1 (first: img0.xml).",
    ]


def test_real_datasets(shared_data):
    bccd = read_voc(shared_data / "bccd", 0.2)
    assert (len(bccd.train), len(bccd.val), bccd.classes) == (205, 87, ["Platelets", "RBC", "WBC"])
    assert bccd.notes[0].startswith("Boxes dropped for having no area: 2")
    voc = read_voc(shared_data / "voc100" / "voc", 0.2, shared_data / "voc100" / "images")
    difficult = np.concatenate([voc.train.all_objects.difficult, voc.val.all_objects.difficult])
    assert (len(voc.train) + len(voc.val), len(difficult), difficult.sum()) == (100, 273, 38)
