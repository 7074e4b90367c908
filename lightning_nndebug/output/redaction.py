"""Takes out of what is written down whatever may quote the data or a hyperparameter.

The console and ``nnd.findings`` get everything.
"""

import re
from dataclasses import replace

from lightning_nndebug.core.sink import Sample
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.names import layer_of

# What ``errors.describe`` makes of an exception. Nothing marks the end of its message.
_OURS = r"(?!(?:NNDebug|NonFinite|Preflight)Error:)"
_QUOTED = re.compile(
    rf"\b{_OURS}(\w*(?:Error|Exception)|(?<=raised )\w+|(?<=error \()\w+): .*", re.DOTALL
)
_WHOLE_EXCEPTION = re.compile(rf"^{_OURS}(\w+): .*", re.DOTALL)
_SINGLE_VALUES = ("activation_min", "activation_max")


def redacted_text(text: str) -> str:
    """An exception keeps only its type: ``float(row)`` and ``table[key]`` quote their argument."""
    kept, cuts = _QUOTED.subn(r"\1", text)
    if not cuts:
        return text
    return kept + ")" * (kept.count("(") - kept.count(")")) + "." * text.endswith(".")


def redacted_finding(finding: Finding) -> Finding:
    return replace(
        finding,
        message=redacted_text(finding.message),
        evidence={
            k: redacted_text(v) if isinstance(v, str) else v for k, v in finding.evidence.items()
        },
        symptoms=tuple(map(redacted_finding, finding.symptoms)),
    )


def redacted_summary(summary: Summary) -> Summary:
    return replace(
        summary,
        findings=list(map(redacted_finding, summary.findings)),
        not_checked={rule: redacted_text(why) for rule, why in summary.not_checked.items()},
        notes=list(map(redacted_text, summary.notes)),
        error=summary.error and redacted_text(_WHOLE_EXCEPTION.sub(r"\1", summary.error)),
    )


def redacted_sample(sample: Sample) -> Sample:
    """A layer that puts out the data keeps its averages, and loses its extremes and histogram."""
    if not (sample.histograms and (raw := sample.data_layers)):
        return sample
    layers = dict(sample.layers)
    for topic in layers.keys() & _SINGLE_VALUES:
        sites, values = layers[topic]
        kept = [position for position, site in enumerate(sites) if layer_of(site) not in raw]
        layers[topic] = [sites[position] for position in kept], values[kept]
    histograms = {s: values for s, values in sample.histograms.items() if layer_of(s) not in raw}
    return replace(sample, layers=layers, histograms=histograms)
