"""Run spotfuse and Tapqir on the same data and device, check that they agree, and compare.

python -m bench.compare [DATA] [--cuda] [--wheels FOLDER] [--out FOLDER]

DATA is a data.tpqr or data.nc. The default is a simulation of the paper's data set A.
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

import spotfuse
from bench import workloads
from bench.peer import environment, tapqir
from bench.peer.guide import tapqir_guide
from bench.workloads import TAPQIR_STEPS, count, seconds, some_images
from spotfuse.files import write_tapqir_data
from spotfuse.files.tables import read_offset
from spotfuse.files.tapqir_data import tapqir_order
from spotfuse.inference.device import choose_device
from spotfuse.model.settings import Settings

# Images in a batch, by device. Each side is timed at the best of its sizes.
BATCHES = {
    "likelihood": {"cpu": [100_000], "cuda": [700_000]},
    "compiled": {"cpu": [5_000], "cuda": [200_000]},
    "sites": {"cpu": [20_000, 60_000], "cuda": [700_000]},
    "exact": {"cpu": [50_000], "cuda": [700_000]},
    "agreement": {"cpu": [2_400], "cuda": [20_000]},
}
ELBO_AGREEMENT, CALL_AGREEMENT = 0.01, 0.99


def measure_spotfuse(data, device):
    """Images per second of each piece, and the whole fit."""
    spotfuse.fit(some_images(data, 5_000), device, model="cosmos")  # compiles
    started = time.perf_counter()
    fit = spotfuse.fit(data, device, model="cosmos")
    fit_seconds = time.perf_counter() - started
    rule = data.offset.compress(data.images, float(fit.posterior["gain"]))

    def rate(piece, make):
        parts = [some_images(data, images) for images in BATCHES[piece][device]]
        return max(count(part) / seconds(make(part), device) for part in parts)

    return fit, {
        "fit_seconds": fit_seconds,
        "passes": fit.passes,
        "rival_passes": fit.posterior.attrs["rival_passes"],
        "backend": fit.posterior.attrs["backend"],
        "fit_nodes": fit.posterior.attrs["offset_nodes"],
        "compress_nodes": rule.nodes,
        "step": count(data) / seconds(workloads.fit_step(data, device), device, 3),
        "exact_step": rate("exact", lambda part: workloads.fit_step(part, device, exact=True)),
        "stock_sites_step": rate("sites", lambda part: workloads.stock_svi_step(part, device)),
        "sites_step": rate("sites", lambda part: workloads.fit_step(part, device, program="sites")),
        "likelihood": rate("likelihood", lambda part: workloads.likelihood(part, device, rule)),
        "exact_likelihood": rate(
            "exact", lambda part: workloads.likelihood(part, device, data.offset)
        ),
        "compiled_reference": rate(
            "compiled", lambda part: workloads.likelihood(part, device, rule, True)
        ),
    }


def check_agreement(python, data, device, folder, priors):
    """Fit a part of the data, and have Tapqir evaluate the result with its own code."""
    write_tapqir_data(some_images(data, BATCHES["agreement"][device][0]), folder / "part.tpqr")
    part = spotfuse.load(folder / "part.tpqr")  # with the offset as Tapqir needs it
    fit = spotfuse.fit(part, device, priors=priors, model="cosmos")
    np.savez(folder / "guide.npz", **tapqir_guide(fit.posterior))
    whole = tapqir.Setting(True, *part.shape[:2])
    options = {"steps": (), "guide": folder / "guide.npz", "guide_setting": whole, "priors": priors}
    theirs = tapqir.measure(python, folder / "part.tpqr", device, passes=8, **options).agreement
    if theirs.error:
        raise OSError(f"Tapqir could not evaluate the fit: {theirs.error}")
    attrs, used = fit.posterior.attrs, (part.on_target & part.mask).numpy()
    ours = fit.posterior["p_specific"].values[tapqir_order(part.on_target.numpy())]
    found = {
        "images": attrs["images"],
        "elbo_gap": (fit.elbo - theirs.elbo) / attrs["images"],
        "elbo_gap_se": float(np.hypot(attrs["elbo_se"], theirs.elbo_se)) / attrs["images"],
        "calls_equal": float(((ours > 0.5) == (theirs.p_specific > 0.5))[used].mean()),
        "left_out": sum(value for name, value in attrs.items() if name.startswith("excluded_")),
    }
    # Tapqir keeps the pixels that the screen leaves out, so then only the calls compare.
    close = abs(found["elbo_gap"]) < ELBO_AGREEMENT + 3 * found["elbo_gap_se"] or found["left_out"]
    return found | {"agree": bool(close and found["calls_equal"] >= CALL_AGREEMENT)}


def rows_of(ours, report):
    """(what, images/s, its peer's name, the peer's images/s)."""
    default, likelihood = report.steps[0], report.likelihoods[0]
    for timing in (default, likelihood):
        if timing.error:
            raise OSError(f"Tapqir failed at its defaults: {timing.error}")
    peers = {
        "default": default,
        "best, same model": tapqir.best([t for t in report.steps if t.setting.bin_size == 1]),
        "best, offset binned": tapqir.best(report.steps),
    }

    def against(what, key, peer):
        return (
            what,
            ours[key],
            f"Tapqir {peer} ({peers[peer].setting})",
            peers[peer].images_per_second,
        )

    kernel = f"`image_log_prob`, {ours['compress_nodes']} nodes"
    theirs = "Tapqir's likelihood", likelihood.images_per_second
    return [
        *(against(f"fused step, {ours['fit_nodes']} nodes", "step", peer) for peer in peers),
        against("fused step, exact sum", "exact_step", "default"),
        *(against("site-by-site step in `fit`", "sites_step", peer) for peer in list(peers)[:2]),
        *(
            against("site-by-site step, stock SVI", "stock_sites_step", peer)
            for peer in list(peers)[:2]
        ),
        (kernel, ours["likelihood"], *theirs),
        ("`image_log_prob`, exact sum", ours["exact_likelihood"], *theirs),
        (
            kernel,
            ours["likelihood"],
            "the reference under `torch.compile`",
            ours["compiled_reference"],
        ),
    ]


def time_to_answer(ours, report, steps):
    """Tapqir's time is extrapolated. The three factors multiply to the ratio."""
    default = report.steps[0]
    total = steps * default.seconds / ours["fit_seconds"]
    fusion, quadrature = (
        ours["exact_step"] / default.images_per_second,
        ours["step"] / ours["exact_step"],
    )
    factors = {
        "fusion": fusion,
        "quadrature": quadrature,
        "fewer passes": total / fusion / quadrature,
    }
    return {"tapqir_seconds": steps * default.seconds, "ratio": total, "factors": factors}


def describe(results):
    ours, answer, agreement = (results[part] for part in ("spotfuse", "answer", "agreement"))
    lines = [
        f"{results['images']:,} images, {results['offset_bins']} offset bins, {ours['backend']}",
        "",
        "| spotfuse | images/s | peer | images/s | ratio |",
        "|---|--:|---|--:|--:|",
        *(f"| {a} | {x:,.0f} | {b} | {y:,.0f} | {x / y:,.1f} |" for a, x, b, y in results["rows"]),
        "",
        f"Time to the answer: {ours['fit_seconds']:.2f} s ({ours['passes']} passes) against "
        f"{answer['tapqir_seconds'] / 3600:,.1f} h (extrapolated: {results['tapqir_steps']:,} "
        f"steps at the measured step time), {answer['ratio']:,.0f} times sooner.",
        "Of that: " + ", ".join(f"{name} {x:,.1f}" for name, x in answer["factors"].items()) + ".",
        f"Agreement on {agreement['images']:,} images: ELBO within {agreement['elbo_gap']:+.4f} "
        f"+- {agreement['elbo_gap_se']:.4f} nats per image, {agreement['calls_equal']:.2%} of "
        f"calls equal: {'yes' if agreement['agree'] else 'NO'}.",
    ]
    failed = [step for step in results["tapqir_settings"] if step["error"]]
    return "\n".join([*lines, *(f"Tapqir failed at {s['setting']}: {s['error']}" for s in failed)])


def plot(results, path):
    from matplotlib.figure import Figure

    bars = {peer: (rate, "0.6") for _, _, peer, rate in results["rows"]}
    bars |= {f"spotfuse {what}": (rate, "tab:blue") for what, rate, _, _ in results["rows"]}
    ordered = sorted(bars.items(), key=lambda bar: bar[1])
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    rates, colours = zip(*(bar for _, bar in ordered), strict=True)
    drawn = axes.barh(
        [name.replace("`", "") for name, _ in ordered], rates, color=colours, log=True
    )
    axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
    axes.set(
        xlabel="images per second", title=results["spotfuse"]["backend"], xlim=(None, 8 * rates[-1])
    )
    figure.savefig(path, dpi=120)


def compare(options):
    device = "cuda" if options.cuda else "cpu"
    if choose_device(device).device.type != device:
        raise ValueError("this GPU cannot run the Triton kernels")
    offset = read_offset(options.offset)
    data = spotfuse.load(options.data) if options.data else workloads.set_a(offset=offset)
    priors = Settings.choose(data.priors, model="cosmos").priors
    python = environment.prepare(options.environment, options.wheels)
    _, ours = measure_spotfuse(data, device)
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "data.tpqr")
        write_tapqir_data(data, path)
        settings = tapqir.candidate_settings(device, data.shape, len(data.offset.values), data.side)
        timings = {"steps": settings, "likelihoods": settings[:1], "seconds": options.seconds}
        report = tapqir.measure(python, path, device, priors=priors, **timings)
        rows = rows_of(ours, report)
        agreement = check_agreement(python, data, device, Path(name), priors)
    return {
        "images": count(data),
        "offset_bins": len(data.offset.values),
        "spotfuse": ours,
        "tapqir": report.info,
        "tapqir_settings": [asdict(t) | {"setting": str(t.setting)} for t in report.steps],
        "tapqir_steps": options.tapqir_steps,
        "rows": rows,
        "answer": time_to_answer(ours, report, options.tapqir_steps),
        "agreement": agreement,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("data", nargs="?", type=Path)
    add("--cuda", action="store_true")
    add("--offset", default="camera", help="of the simulation: a number, 'camera' or a CSV")
    add("--out", type=Path, default=Path("build/compare"), help="for compare.json and compare.png")
    add("--environment", type=Path, default=Path(".venv-tapqir"), help="where Tapqir is installed")
    add("--wheels", type=Path, help="install Tapqir offline from this folder")
    add("--tapqir-steps", type=int, default=TAPQIR_STEPS, help="how many Tapqir needs on the data")
    add("--seconds", type=float, default=2.0, help="spent timing each of Tapqir's settings")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        results = compare(options)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    (options.out / "compare.json").write_text(json.dumps(results, indent=1))
    plot(results, options.out / "compare.png")
    print(describe(results))
    sys.exit(0 if results["agreement"]["agree"] else "error: the two programs disagree")


if __name__ == "__main__":
    main()
