version: 1
description: Reads GitHub issues.
egress:
  - {host: api.github.com, methods: [GET], paths: [/repos/*/*/issues/*]}
credential: {stamp: true, optional: true}
tools:
  parse: {command: [python3, issues.py, parse]}
  issue: {command: [python3, issues.py, issue]}
