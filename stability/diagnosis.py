"""Findings: causes of failure that lie in the data, the loss or the model and not in the settings."""

from dataclasses import dataclass
from typing import Any

from stability.exclusion import Exclusion


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault. `code` never changes between releases; `rows` are zero-based."""

    code: str
    message: str
    remedy: str
    curable: bool  # whether some settings train in spite of it
    evidence: str = ""
    rows: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What the checks found, how much they saw, and the batch sizes that they rule out."""

    findings: tuple[Finding, ...] = ()
    coverage: str = ""
    exclusions: tuple[Exclusion, ...] = ()

    @property
    def curable(self) -> bool:
        return all(finding.curable for finding in self.findings)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Diagnosis":
        findings = tuple(Finding(**{**finding, "rows": tuple(finding["rows"])}) for finding in stored["findings"])
        exclusions = tuple(Exclusion(**exclusion) for exclusion in stored["exclusions"])
        return cls(findings=findings, coverage=stored["coverage"], exclusions=exclusions)
