# mine
servers:
  git:     {command: uvx, args: [mcp-server-git, --port, 8080, 1.10, 007, True], tags: code, env: {DEBUG: true, K: "${KEY}"}}
  docs:    {url: "https://docs.example/mcp", headers: {Authorization: "Bearer ${DOCS_KEY}"}, call_timeout: 20s}
  search:  {replicas: ["http://a.example/mcp", "http://b.example/mcp"], protocol_versions: [2025-11-25]}
  mine:
    python: "tools.py:server"
    prefix: false
    tags:
      - café
      - two
  phone:   {builtin: device, bridge: hdc}
  notes:   {builtin: knowledge, paths: [~/notes]}
aliases:   {diff: "git:git_diff"}
fallbacks: {"docs:search": ["search:query", {tool: x, add: {a: 1.50}}]}
