"""Recent activity, for the dashboard's chart and for monitoring."""

from datetime import datetime, timedelta

from sqlalchemy import BigInteger, cast, extract, func, select
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.tables import PENDING_STATUSES, Job, Status, Study

HISTORY_HOURS = 24
FINAL_STATUSES = tuple(status for status in Status if status not in PENDING_STATUSES)
_SECONDS_PER_HOUR = 3600


def count_outcomes_by_hour(session: Session) -> list[dict[Status, int]]:
    """Count finished jobs by final status for each hour, newest first. A rerun job counts once."""
    now = get_utc_now()
    finished_s = cast(extract("epoch", Job.finished_at), BigInteger)
    hours_ago = ((int(now.timestamp()) - finished_s) // _SECONDS_PER_HOUR).label("hours_ago")
    rows = session.execute(
        select(hours_ago, Study.status, func.count())
        .join_from(Job, Study)
        .where(Job.finished_at.between(now - timedelta(hours=HISTORY_HOURS), now))
        .group_by("hours_ago", Study.status)
    )
    counts = {(hour, status): count for hour, status, count in rows}
    return [{status: counts.get((hour, status), 0) for status in FINAL_STATUSES} for hour in range(HISTORY_HOURS)]


def get_last_arrival_time(session: Session) -> datetime | None:
    """Return the creation time of the newest study."""
    return session.scalar(select(Study.created_at).order_by(Study.id.desc()).limit(1))
