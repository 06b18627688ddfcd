//! Holds back text for as long as it could be the start of a stop string.

pub struct StopFilter {
    stops: Vec<Stop>,
    include_stop: bool,
    /// The longest ending of the text so far that starts a stop string.
    held: String,
}

impl StopFilter {
    pub fn new(stops: Vec<String>, include_stop: bool) -> Self {
        let stops = stops.into_iter().filter(|stop| !stop.is_empty()).map(Stop::new).collect();
        Self { stops, include_stop, held: String::new() }
    }

    /// The stop string that ends first wins, and of those the longest. Any other rule would make
    /// the reply depend on where its tokens happen to end.
    ///
    /// Returns the text that is released, and the stop string if one is complete.
    pub fn push(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        let start = self.held.len();
        self.held.push_str(text);
        for (byte, end) in text.bytes().zip(start + 1..) {
            let completed = self.stops.iter_mut().filter_map(|stop| stop.advance(byte));
            if let Some(stop) = completed.max_by_key(|stop| stop.len())
                && may_stop
            {
                let mut text = std::mem::take(&mut self.held);
                text.truncate(if self.include_stop { end } else { end - stop.len() });
                return (text, Some(stop.to_owned()));
            }
        }
        // A match begins where its stop string does, on a character boundary.
        let keep = self.stops.iter().map(|stop| stop.matched).max().unwrap_or(0);
        (self.held.drain(..self.held.len() - keep).collect(), None)
    }

    pub fn finish(&mut self) -> String {
        self.stops.iter_mut().for_each(|stop| stop.matched = 0);
        std::mem::take(&mut self.held)
    }
}

/// A Knuth-Morris-Pratt matcher. Its state is the number of bytes to hold back, which the search
/// crates do not expose.
struct Stop {
    text: String,
    /// `borders[i]` is the longest proper ending of `text[..=i]` that also starts `text`.
    borders: Vec<usize>,
    /// Always less than the length of `text`.
    matched: usize,
}

impl Stop {
    fn new(text: String) -> Self {
        let mut stop = Self { text, borders: vec![0], matched: 0 };
        for i in 1..stop.text.len() {
            stop.borders.push(stop.extend(stop.borders[i - 1], stop.text.as_bytes()[i]));
        }
        stop
    }

    /// Takes the next byte, and returns the stop string if that completes it.
    fn advance(&mut self, byte: u8) -> Option<&str> {
        self.matched = self.extend(self.matched, byte);
        (self.matched == self.text.len()).then(|| {
            self.matched = self.borders[self.matched - 1];
            self.text.as_str()
        })
    }

    /// The length of the match after `byte`, given its length before.
    fn extend(&self, mut matched: usize, byte: u8) -> usize {
        let text = self.text.as_bytes();
        while matched > 0 && text[matched] != byte {
            matched = self.borders[matched - 1];
        }
        matched + usize::from(text[matched] == byte)
    }
}
