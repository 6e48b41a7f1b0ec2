"""What the tests share: a private workspace, small real projects and checks on processes."""
