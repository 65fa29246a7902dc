"""`pycudaops deepmatching`: the command line of DeepMatching's own program, for pipelines that call it."""

from itertools import islice
from math import floor, isfinite, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycudaops.cli.common import PATH, matching_files, warn

if TYPE_CHECKING:
    from pycudaops.matching import Matcher

_DEFAULT_MAX_SCALE, _DEFAULT_ROT_RANGE = 4, (0, 360)  # Each applies once the other option asks for a search.


class _WholeWordOptions(click.Command):
    """Click would read an unknown `-kmeans` as the letters `-k -m ...`, and name only the first."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        values = {name: 0 if option.is_flag else option.nargs for option in options for name in option.opts}
        words = iter(args)
        for word in words:
            if word.startswith("-") and word not in values:
                raise click.NoSuchOption(word, ctx=ctx)
            list(islice(words, values.get(word, 0)))
        return super().parse_args(ctx, args)


def _check_power(context: click.Context, option: click.Parameter, power: float | None) -> None:
    from pycudaops.matching.levels import POWER

    if power not in (None, POWER):
        raise click.BadParameter(f"it is {power:g}, but only {POWER} is offered")


def turns_in(least: float, most: float) -> list[int]:
    """Return our clockwise turns for a range of anticlockwise degrees, whose ends round to multiples of 45."""
    if not (isfinite(least) and isfinite(most) and least <= most):
        raise click.BadParameter("give degrees with FROM <= TO, such as -45 45", param_hint="-rot_range")
    first, last = (floor(degrees / 45 + 0.5) for degrees in (least, most))
    return sorted({-step % 8 for step in range(first, last + 1)[:8]})


def _matcher(exponent: int, max_scale: float | None, rot_range: tuple[float, float] | None, radius: float) -> "Matcher":
    from pycudaops.matching.matcher import Matcher, TurningMatcher

    searches = max_scale is not None or rot_range is not None
    if searches and radius:
        raise click.UsageError("-ngh_rad cannot be used with -max_scale or -rot_range.")
    try:
        if not searches:
            return Matcher(downscale=2**exponent, max_motion=radius or None)
        turns = turns_in(*(rot_range or _DEFAULT_ROT_RANGE))
        return TurningMatcher(turns, downscale=2**exponent, max_scale=max_scale or _DEFAULT_MAX_SCALE)
    except ValueError as error:
        raise click.UsageError(str(error).removeprefix("Matcher: ")) from error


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
@click.option(
    "-out", type=PATH, default="-", metavar="FILE", help="Write the matches here, and not to standard output."
)
@click.option(
    "-max_scale",
    "-scale",
    "max_scale",
    type=click.FloatRange(min=1),
    metavar="S",
    help="Search over zooms up to this ratio, either way. Without -rot_range, every turn is searched too.",
)
@click.option(
    "-rot_range",
    "-rot",
    "rot_range",
    type=(float, float),
    metavar="FROM TO",
    help="Search over the anticlockwise turns from A to B in this range, in steps of 45 degrees. Without -max_scale, "
    f"zooms up to {_DEFAULT_MAX_SCALE} are searched too.",
)
@click.option(
    "-ngh_rad",
    "radius",
    type=click.FloatRange(min=0),
    default=0,
    metavar="N",
    help="Give only matches within N pixels. 0 is no limit.",
)
@click.option(
    "-resize",
    "size",
    type=(click.IntRange(min=1), click.IntRange(min=1)),
    metavar="W H",
    help="Match both images at this size. Coordinates are still those of the originals.",
)
@click.option("-nlpow", type=float, callback=_check_power, expose_value=False, metavar="F", help="Only 1.4 is offered.")
@click.option("-nt", "-mem", type=int, metavar="N", expose_value=False, help="These change nothing.")
@click.option(
    "-v", "-png_settings", "-jpg_settings", "-improved_settings", is_flag=True, expose_value=False, help="Nor do these."
)
def deepmatching(a: Path, b: Path, out: Path, size: tuple[int, int] | None, **options: Any) -> None:
    """Match image A to image B, with the options and output of DeepMatching's own program.

    Standard output holds only matches, and is empty on a failure.
    """
    from pycudaops.images.pictures import MAX_PIXELS
    from pycudaops.jobs import matches

    if size and prod(size) > MAX_PIXELS:
        raise click.BadParameter("it must be at most 100 megapixels", param_hint="-resize")
    matcher, outputs = _matcher(**options), [matches.Output(out, ".txt")]
    with matching_files():
        images = matches.read_pair(a, b, outputs, upright=False)  # DeepFlow, which takes the matches, turns nothing.
        matched = images.match_resized(matcher, size) if size else images.match(matcher)
        for warning in matches.save(outputs, matched).warnings:
            warn(warning)
