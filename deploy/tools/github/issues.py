"""Two tools. Each takes {"url": "https://github.com/OWNER/REPOSITORY/issues/NUMBER"}."""

import json
import os
import re
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import egress_tool


def parse(given):
    match = re.fullmatch(r"https://github\.com/([\w.-]+/[\w.-]+)/issues/(\d+)", given.get("url", ""))
    if not match:
        raise egress_tool.Failure("that is not an issue's URL", code="bad_url")
    return {"repository": match[1], "number": int(match[2])}


def issue(given):
    api = os.environ.get("EGRESS_ENDPOINT", "https://api.github.com")
    request = Request("{}/repos/{repository}/issues/{number}".format(api, **parse(given)))
    try:
        with urlopen(request) as response:
            found = json.load(response)
    except HTTPError as error:
        raise egress_tool.failure_from(error) from None
    return {"title": found["title"], "state": found["state"]}


egress_tool.serve({"parse": parse, "issue": issue}[sys.argv[1]])
