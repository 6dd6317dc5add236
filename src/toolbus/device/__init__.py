"""The device server: tools that read and drive this machine or HarmonyOS devices, over a `PlatformBridge`."""
