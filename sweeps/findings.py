"""A diagnosis in plain words."""

from stability.diagnosis import Diagnosis


def describe_findings(diagnosis: Diagnosis) -> str:
    lines = [f"[{finding.code}] {finding.message} {finding.remedy}" for finding in diagnosis.findings]
    return "\n".join([*(lines or ["No fault found."]), diagnosis.coverage])
