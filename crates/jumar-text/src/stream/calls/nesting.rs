//! Follows the brackets and strings of JSON, to find where a value ends without parsing it.

#[derive(Clone, Copy, Default)]
pub struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

/// What a character did.
#[derive(PartialEq, Eq)]
pub enum DepthChange {
    /// It opened an object or a list, whose members are at this depth.
    Opened(usize),
    /// It closed one, and left this many open.
    Closed(usize),
    /// It began a tag, outside any string. So the JSON has broken off.
    Tag,
    Other,
}

impl Nesting {
    pub fn is_in_string(&self) -> bool {
        self.in_string
    }

    pub fn push(&mut self, c: char) -> DepthChange {
        if self.in_string {
            self.in_string = self.escaped || c != '"';
            self.escaped = !self.escaped && c == '\\';
            return DepthChange::Other;
        }
        match c {
            '{' | '[' => {
                self.depth += 1;
                DepthChange::Opened(self.depth)
            }
            '}' | ']' => {
                self.depth = self.depth.saturating_sub(1);
                DepthChange::Closed(self.depth)
            }
            '<' => DepthChange::Tag,
            _ => {
                self.in_string = c == '"';
                DepthChange::Other
            }
        }
    }
}
