# A code reviewer. Set a model, then:
#   toolbus run review.yaml -c review.toolbus.yaml "审查 review_servers.py"
agent:
  name: 代码审查助手
  tools: [code_analysis:lint, code_analysis:security_scan, git:diff]
  prompts: [code_review:standard]
  orchestration: {strategy: sequential, fallback: skip_on_error}
  context:
    resources: [project:style_guide, project:security_policy]
