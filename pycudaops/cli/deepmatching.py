"""`pycudaops deepmatching`: the command line of DeepMatching's own program, for pipelines that call it."""

from itertools import islice
from pathlib import Path

import click

from pycudaops.cli.common import PATH, matching_files
from pycudaops.cli.match import match_pair


class _WholeWordOptions(click.Command):
    """Click would read an unknown `-ngh_rad` as the letters `-n -g ...`, and name only the first."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        values = {name: 0 if option.is_flag else option.nargs for option in options for name in option.opts}
        words = iter(args)
        for word in words:
            if word.startswith("-") and word not in values:
                raise click.NoSuchOption(word, ctx=ctx)
            list(islice(words, values.get(word, 0)))
        return super().parse_args(ctx, args)


@click.command(cls=_WholeWordOptions, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option(
    "-downscale",
    "-R",
    "exponent",
    type=click.IntRange(0, 10),
    default=1,
    show_default=True,
    metavar="N",
    help="Match at the size divided by 2^N.",
)
@click.option("-out", type=PATH, metavar="FILE", help="Write the matches here, and not to standard output.")
@click.option("-max_scale", default=1.0, metavar="S", help="Search over zooms up to this ratio, either way.")
@click.option(
    "-rot_range",
    type=(float, float),
    default=(0, 0),
    metavar="FROM TO",
    help="Search over the multiples of 45 degrees in this range.",
)
@click.option("-nt", "-mem", type=int, metavar="N", expose_value=False, help="These change nothing.")
@click.option(
    "-v", "-png_settings", "-jpg_settings", "-improved_settings", is_flag=True, expose_value=False, help="Nor do these."
)
def deepmatching(
    a: Path, b: Path, exponent: int, out: Path | None, max_scale: float, rot_range: tuple[float, float]
) -> None:
    """Match image A to image B, with the options and output of DeepMatching's own program.

    Standard output holds only matches, and is empty on a failure.
    """
    from pycudaops.files.matches import Output
    from pycudaops.matching import search
    from pycudaops.matching.matcher import TurningMatcher

    if not (turns := search.turns_between(*rot_range)):
        raise click.BadParameter(
            "give FROM <= TO with a multiple of 45 between them, such as -45 45", param_hint="-rot_range"
        )
    with matching_files():
        matcher = TurningMatcher(turns, downscale=2**exponent, max_scale=max_scale)
        match_pair(matcher, a, b, [] if out is None or out == Path("/dev/stdout") else [Output(out, ".txt")])
