import shutil
import subprocess
import sys
import tomllib
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT


def test_the_training_step_needs_only_torch_torchvision_and_einops():
    others = "ray deepspeed pydantic yaml av cv2 pyarrow safetensors transformers boto3 scipy rich"
    code = f"""
import sys
sys.modules.update(dict.fromkeys({others.split()}))
sys.path.insert(0, "{ROOT}/benchmarks")
import step, cm2ray.networks.convert, cm2ray.training.decoding
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_ray_data_readers_import_no_torch():
    modules = "cm2ray.pipeline.clip_storing, cm2ray.runtime.batch_streaming"
    modules += ", cm2ray.pipeline.clip_descriptors"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_help_loads_no_large_library():
    large = {"torch", "ray", "numpy", "pydantic", "av", "cv2", "pyarrow"}
    code = f"import sys, cm2ray.cli; sys.exit(sorted({large} & sys.modules.keys()) or None)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_wheel_has_every_file_of_the_package(tmp_path):
    for name in ("cm2ray", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(f.relative_to(tmp_path)) for f in tmp_path.rglob("*") if f.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", "."]
    subprocess.run(command, cwd=tmp_path, check=True)
    packed = ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {
        n.replace("cm2ray/configs", "configs") for n in packed if "dist-info" not in n
    } == expected


def test_version_option_prints_the_packages_version(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version")[:2] == (0, f"cm2ray {version}\n")


def test_constraints_pin_every_dependency_without_a_url():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines())
    versions = {canonicalize_name(name): version for name, version in pins.items()}
    for text in [*project["dependencies"], *project["optional-dependencies"]["dev"]]:
        requirement = Requirement(text)
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier
