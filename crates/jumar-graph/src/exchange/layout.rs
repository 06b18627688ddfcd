//! Which experts of a layer each group of ranks holds.

use std::ops::Range;

use crate::share::deal;

/// A layer's experts, in the *slots* of each [group](crate::Mesh::expert_groups). Every expert has a
/// slot, and a busy one may have one in several groups. Slots are numbered through all the groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertLayout {
    /// The expert in each slot.
    slots: Vec<usize>,
    /// Where each group's slots begin, and where the last one's end.
    bounds: Vec<usize>,
    /// The slots of each expert.
    copies: Vec<Vec<usize>>,
}

impl ExpertLayout {
    /// Checks the lists of a layer that has so many `experts`. An error is the end of a sentence.
    pub fn new(groups: &[Vec<usize>], experts: usize) -> Result<Self, String> {
        let mut layout =
            Self { slots: Vec::new(), bounds: vec![0], copies: vec![Vec::new(); experts] };
        for (group, held) in groups.iter().enumerate() {
            if held.is_empty() {
                return Err(format!("gives device {group} no expert"));
            }
            for &expert in held {
                let Some(copies) = layout.copies.get_mut(expert) else {
                    return Err(format!("names expert {expert}, but there are only {experts}"));
                };
                // A second copy in one group would take no load off it.
                if copies.last().is_none_or(|&slot| slot < layout.bounds[group]) {
                    copies.push(layout.slots.len());
                    layout.slots.push(expert);
                }
            }
            layout.bounds.push(layout.slots.len());
        }
        match layout.copies.iter().position(Vec::is_empty) {
            Some(expert) => Err(format!("leaves out expert {expert}")),
            None => Ok(layout),
        }
    }

    /// A run of experts for each group. With `redundant` slots, all groups have equally many, and
    /// fill them with the experts that follow their own.
    pub fn in_runs(experts: usize, groups: usize, redundant: usize) -> Result<Self, String> {
        let each = experts.saturating_add(redundant) / groups;
        if redundant > 0 && (each > experts || each * groups != experts + redundant) {
            return Err(format!(
                "has {experts} experts and {redundant} redundant ones, which do not make {groups} \
                 equal lists of distinct experts"
            ));
        }
        let run = |group| {
            let own = deal(experts, group, groups)?;
            Some(Vec::from_iter((own.start..own.end.max(own.start + each)).map(|it| it % experts)))
        };
        let runs = (0..groups).map(run).collect::<Option<Vec<_>>>();
        Self::new(&runs.ok_or(format!("has {experts} experts for {groups} ranks"))?, experts)
    }

    /// How many experts the layer has.
    pub fn experts(&self) -> usize {
        self.copies.len()
    }

    /// How many groups there are.
    pub fn groups(&self) -> usize {
        self.bounds.len() - 1
    }

    /// The expert in each slot.
    pub fn slots(&self) -> &[usize] {
        &self.slots
    }

    /// The slots of a group.
    pub fn span(&self, group: usize) -> Range<usize> {
        self.bounds[group]..self.bounds[group + 1]
    }

    /// The experts of a group, in the order of their slots.
    pub fn held(&self, group: usize) -> &[usize] {
        &self.slots[self.span(group)]
    }

    /// The group that has `slot`.
    pub fn group_of(&self, slot: usize) -> usize {
        self.bounds.partition_point(|&start| start <= slot) - 1
    }

    /// The slots of an expert.
    pub fn copies(&self, expert: usize) -> &[usize] {
        &self.copies[expert]
    }

    /// Puts `expert` in `slot`. The caller sees to it that the one before has another.
    pub fn assign(&mut self, slot: usize, expert: usize) {
        let before = std::mem::replace(&mut self.slots[slot], expert);
        self.copies[before].retain(|&other| other != slot);
        self.copies[expert].push(slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_expert_has_a_slot() {
        let lists = |it: ExpertLayout| Vec::from_iter((0..3).map(|at| it.held(at).to_vec()));
        let dealt = |experts, redundant| ExpertLayout::in_runs(experts, 3, redundant).map(lists);
        assert_eq!(dealt(7, 0), Ok(vec![vec![0, 1, 2], vec![3, 4], vec![5, 6]]));
        assert_eq!(dealt(7, 2), Ok(vec![vec![0, 1, 2], vec![3, 4, 5], vec![5, 6, 0]]));
        assert!(dealt(7, 1).is_err() && dealt(2, 0).is_err() && dealt(3, 9).is_err());

        let mapped = |last: &[usize]| ExpertLayout::new(&[vec![0], vec![1, 1], last.into()], 3);
        assert_eq!(mapped(&[2, 0]).map(lists), Ok(vec![vec![0], vec![1], vec![2, 0]]));
        assert_eq!(mapped(&[0]), Err("leaves out expert 2".into()));
        assert_eq!(mapped(&[2, 3]), Err("names expert 3, but there are only 3".into()));
        assert_eq!(mapped(&[]), Err("gives device 2 no expert".into()));
    }
}
