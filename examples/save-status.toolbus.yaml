# The servers of save-status.yaml. The second may write only in this folder.
servers:
  git: {command: uvx, args: [mcp-server-git]}
  files: {command: npx, args: [-y, "@modelcontextprotocol/server-filesystem", .], cwd: .}
agents: [save-status.yaml]
