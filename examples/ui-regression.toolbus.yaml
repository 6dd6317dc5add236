# The fake phone has the example's app. For real devices and your own app, use `bridge: hdc`.
servers:
  phone: {builtin: device, bridge: fake, allow_control: true}
