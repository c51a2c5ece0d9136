import json
import logging

import pytest

from app.logging_config import JsonFormatter, TextFormatter
from tests.support.images import PATIENT_NAME


def test_json_formatter_writes_single_line_with_job_id():
    attributes = {"name": "worker", "levelname": "INFO", "created": 86_400.5, "job_id": 7}
    record = logging.makeLogRecord(attributes | {"msg": "From %s", "args": ('"A"\nB',)})

    (line,) = JsonFormatter().format(record).splitlines()

    assert json.loads(line) == {
        "time": "1970-01-02T00:00:00.500+00:00",
        "level": "INFO",
        "logger": "worker",
        "job_id": 7,
        "message": 'From "A"\nB',
    }


@pytest.mark.parametrize("formatter", [JsonFormatter(), TextFormatter()])
def test_formatter_logs_exception_type_and_location_without_message(formatter):
    with pytest.raises(KeyError) as exc_info:
        {}[PATIENT_NAME]
    record = logging.makeLogRecord({"exc_info": (exc_info.type, exc_info.value, exc_info.tb)})

    line = formatter.format(record)

    assert "KeyError" in line
    assert "test_logging_config.py" in line
    assert PATIENT_NAME not in line
