# A fixed workflow, which needs no model:
#   toolbus run save-status.yaml -c save-status.toolbus.yaml -i repo=$PWD/.. -i out=$PWD/status.txt
agent:
  name: save-status
  steps:
    - {id: status, tool: "git:git_status", with: {repo_path: "{{ inputs.repo }}"}}
    - {id: save, tool: "files:write_file", with: {path: "{{ inputs.out }}", content: "{{ steps.status.text }}"}}
