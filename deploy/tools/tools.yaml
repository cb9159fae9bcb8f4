version: 1
extensions:
  github:
    archive: github
    sha256: 94d6e14a9788fc23f701495d8b6b98c388d63827e1ad8f40602f9bd4d40ac412
    credential: {from: {env: GITHUB_TOKEN}}
    timeout: 30s
