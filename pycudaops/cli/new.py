"""`pycudaops new`."""

import keyword
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from string import Template

import click

from pycudaops.core.names import snake_case

_TEMPLATES = {suffix: Path(__file__).with_name("templates") / f"layer{suffix}.template" for suffix in (".cu", ".py")}


def _check_name(context: click.Context, argument: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"[A-Z][A-Za-z0-9_]{0,63}", name) or keyword.iskeyword(name):
        raise click.BadParameter(f"{name!r} must be a class's name that begins with a capital, such as Gain")
    stem = snake_case(name)
    if keyword.iskeyword(stem) or stem in sys.stdlib_module_names or stem in (*sys.modules, "pycuda", "torch"):
        raise click.BadParameter(f"Python has another use for `{stem}`, so {stem}.py would be in its way")
    if re.search(rf"^(    )?{name}(,$| =)", _TEMPLATES[".py"].read_text(), re.MULTILINE):  # an import, or a constant
        raise click.BadParameter(f"the new file has another use for {name}")
    return name


@click.command()
@click.argument("name", callback=_check_name)
def new(name: str) -> None:
    """Write a working layer called NAME into this folder, as a .cu file and a .py file. Nothing is overwritten."""
    stem = snake_case(name)
    try:
        with ExitStack() as undo:
            for suffix, template in _TEMPLATES.items():
                with (path := Path(stem + suffix)).open("x") as file:
                    undo.callback(path.unlink)
                    file.write(Template(template.read_text()).substitute(name=name, stem=stem))
            undo.pop_all()
    except OSError as error:
        raise click.ClickException(f"{path}: {error.strerror}. Nothing was written") from error
    click.echo(f"Wrote {stem}.cu and {stem}.py. Try `pycudaops selftest {stem}.py`, with --emulate if there is no GPU.")
