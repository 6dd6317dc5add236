# A UI regression test is a workflow over the device tools. It needs no model, and exits non-zero if a step fails.
#   toolbus run examples/ui-regression.yaml -c examples/ui-regression.toolbus.yaml
# With `device: all`, each step runs on every connected device, and fails if it fails on any.
agent:
  name: a-note-is-saved
  steps:
    - {id: wake, tool: "phone:wake_screen", with: {device: all}}
    - {id: start, tool: "phone:start_app", with: {device: all, bundle: com.example.notes}}
    - {id: in_front, tool: "phone:assert_app", with: {device: all, bundle: com.example.notes}}
    - {id: nothing_to_save, tool: "phone:assert_element", with: {device: all, element: {text: Save}, enabled: false}}
    - {id: write, tool: "phone:type_text", with: {device: all, element: {id: draft}, text: 买牛奶 & eggs}}
    - {id: save, tool: "phone:tap", with: {device: all, element: {text: Save}}}
    - {id: saved, tool: "phone:assert_element", with: {device: all, element: {id: note, text: 买牛奶 & eggs}, count: 1}}
    - {id: stop, tool: "phone:stop_app", with: {device: all, bundle: com.example.notes}}
